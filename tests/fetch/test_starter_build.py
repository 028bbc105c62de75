from huggingface_hub.constants import HF_HUB_CACHE


def test_a_killed_build_leaves_nothing_broken_and_a_finished_one_is_kept(
    serve, tmp_path, starter_file
):
    env, folder = {"XDG_CACHE_HOME": str(tmp_path)}, tmp_path / "denoised"
    env["HF_HUB_CACHE"] = HF_HUB_CACHE
    killed = serve(model=None, env=env, wait=False)
    partial = folder / "starter.partial"
    killed.wait_for_log("building the starter")
    killed.process.kill()
    partial.write_bytes(starter_file.read_bytes()[:5000])
    assert not list(folder.glob("*.gguf"))

    assert "building the starter" in serve(model=None, env=env).log
    assert (folder / starter_file.name).read_bytes() == starter_file.read_bytes()
    assert not partial.exists()
    assert "building the starter" not in serve(model=None, env=env).log
