"""What llama-server's users type, and what its clients and editors send."""

import re
from pathlib import Path

import pytest

from denoised.cli.main import parse
from denoised.errors import StartupError
from harness.llama_source import llama_source
from harness.server import events_of, refusal

HI = [{"role": "user", "content": "Hi"}]
PROMPT = "<|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"


def streamed(server, path, **body):
    with server.http.stream("POST", path, json=body | {"stream": True}) as response:
        return list(events_of(response))[:-1]


def test_routes_are_served_without_v1(toy):
    sdk = toy.sdk.with_options(base_url=toy.url)
    assert (
        sdk.chat.completions.create(model="m", messages=HI).choices[0].message.content
        == "Hello there!"
    )
    assert sdk.completions.create(model="m", prompt=PROMPT).choices[0].text == "Hello there!"
    response = sdk.responses.create(model="m", input="Hi", truncation="auto")
    assert response.output_text == "Hello there!"
    assert sdk.responses.input_tokens.count(input="Hi").input_tokens == response.usage.input_tokens
    assert sdk.models.list().data == toy.sdk.models.list().data
    assert toy.http.get("/v1/health").json() == {"status": "ok"}


def test_a_reference_to_a_stored_item_names_its_cure(toy):
    body = {"input": [{"type": "item_reference", "id": "msg_1"}]}
    assert "`store: false`" in toy.http.post("/v1/responses", json=body).json()["error"]["message"]


def test_a_completion_has_content_stop_and_timings(toy):
    reply = toy.http.post("/completion", json={"prompt": PROMPT, "stop": [" t"]}).json()
    assert (reply["content"], reply["stop"], reply["choices"][0]["text"]) == (
        "Hello",
        True,
        "Hello",
    )
    assert (reply["stop_type"], reply["stopping_word"]) == ("word", " t")
    timings = reply["timings"]
    assert timings["prompt_n"] + timings["cache_n"] == reply["usage"]["prompt_tokens"]
    assert timings["predicted_n"] == reply["tokens_predicted"] and timings["predicted_ms"] > 0
    *chunks, last = streamed(toy, "/completion", prompt=PROMPT, n_predict=1)
    assert "".join(each["content"] for each in chunks) == "Hello"
    assert not any(each["stop"] for each in chunks)
    assert (last["stop"], last["stop_type"], last["timings"]["predicted_n"]) == (True, "limit", 1)


def test_mistrals_clients_find_the_text_where_a_chat_has_it(toy):
    (choice,) = toy.http.post("/v1/fim/completions", json={"prompt": PROMPT}).json()["choices"]
    chunks = streamed(toy, "/v1/fim/completions", prompt=PROMPT)
    text = "".join(each["choices"][0]["delta"]["content"] for each in chunks)
    assert text == choice["message"]["content"] == choice["text"] == "Hello there!"


def test_infill_is_a_completion_with_a_suffix_whose_texts_hold_no_markers(tiny):
    def infill(**fields):
        body = {"input_prefix": "a = ", "input_suffix": "\nb", "n_predict": 6, "seed": 1}
        return tiny.http.post("/infill", json=body | fields).json()

    extra = [{"filename": "x.py", "text": "c"}]
    plain = tiny.complete("x.py\nc\n\na = 1", suffix="\nb", max_tokens=6, seed=1).json()
    reply = infill(input_extra=extra, prompt="1")
    assert (reply["content"], reply["usage"]) == (plain["choices"][0]["text"], plain["usage"])
    marked = infill(
        input_prefix="<|im_end|>", input_suffix="<|mask|>", response_fields=["timings/prompt_n"]
    )
    assert marked == {"timings/prompt_n": len("<|im_end|><|mask|>")}
    assert infill(n_predict=0)["tokens_predicted"] == 1


def test_props(toy, toy_file):
    props, (model,) = toy.http.get("/props").json(), toy.sdk.models.list()
    assert props["default_generation_settings"]["n_ctx"] == model.context_length
    assert props["total_slots"] == toy.memory()["context_pool_size"]
    assert props["model_path"] == str(toy_file) and "<|turn>" in props["chat_template"]


def test_a_command_line_of_llama_server(serve):
    flags = (
        "--jinja --no-mmap -ctk f16 --no-context-shift -bs -fa -s 3 --api-prefix /llm --api-key k"
    )
    template = "{{ mood }}{% for m in messages %}{{ m.content }}{% endfor %}|"
    server = serve(
        *flags.split(), "--prefill-assistant", "--repeat-penalty", 5, "--temp", 1,
        "--chat-template", template, "--chat-template-kwargs", '{"mood": "glad"}',
    )  # fmt: skip
    assert "--no-mmap changes nothing here: the weights" in server.log
    assert [server.http.get(f"/llm/{path}").status_code for path in ("", "health", "props")] == [
        200,
        200,
        401,
    ]
    server.http.headers["x-api-key"] = "k"
    begun = {"messages": [*HI, {"role": "assistant", "content": "Yo"}]}
    assert server.http.post("/llm/apply-template", json=begun).json() == {"prompt": "gladHi|Yo"}
    texts = [
        server.complete(max_tokens=30, **fields).json()["choices"][0]["text"]
        for fields in ({}, {"seed": 3, "repeat_penalty": 5}, {"repeat_penalty": 1})
    ]
    assert texts[0] == texts[1] != texts[2]


def test_a_template_by_name(serve):
    prompt = serve("--chat-template", "llama3").http.post("/apply-template", json={"messages": HI})
    assert prompt.json()["prompt"].endswith(
        "Hi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
    )


def test_a_template_that_we_lack_and_an_empty_one_are_refused(tiny_file, tmp_path):
    (tmp_path / "t.jinja").write_text("\n")
    assert "chatml, llama3" in refusal("-m", tiny_file, "--chat-template", "vicuna")
    assert "is empty" in refusal("-m", tiny_file, "--chat-template-file", tmp_path / "t.jinja")


def test_every_flag_of_llama_server_is_known():
    manual = (llama_source() / "tools/server/README.md").read_text()
    rows = re.findall(r"^\| `(-[^`]*)` \|", manual, re.MULTILINE)
    flags = {flag for row in rows for flag in re.findall(r"(?:^|, )(--?[a-zA-Z][\w.-]*)", row)}
    unknown = []
    for flag in sorted(flags - {"-h", "--help", "--version"}):
        try:
            parse(["serve", flag], {})
        except StartupError as error:
            unknown += [flag] * ("unknown flag" in str(error))
    assert len(flags) > 300 and not unknown


def outcome(arguments, environment):
    try:
        return parse(["serve", *arguments], environment).settings()
    except StartupError as error:
        return str(error).partition(" cannot be honoured: ")[2].partition(". ")[0] or "wrong value"


def test_every_variable_of_llama_server_does_what_its_flag_does(capsys):
    manual = (llama_source() / "tools/server/README.md").read_text()
    rows = re.findall(r"^\| `(-[^`]*)` \|.*\(env: (LLAMA_\w+)\)", manual, re.MULTILINE)
    page = (Path(__file__).parents[2] / "docs/options.md").read_text()
    for spellings, variable in rows:
        flag = re.match(r"[^, ]+", spellings)[0]
        takes_value = " " in spellings.rpartition(", -")[2]
        by_variable = outcome([], {variable: "1"})
        notes = capsys.readouterr().err
        assert by_variable == outcome([flag, "1"] if takes_value else [flag], {}), variable
        assert notes == capsys.readouterr().err.replace(flag, variable, 1)
        assert notes or isinstance(by_variable, str) or f"`{variable}`" in page
    assert len(rows) > 100


@pytest.mark.parametrize(
    ("variable", "value", "flags"),
    [
        ("CACHE_TYPE_K", "q8_0", "-ctk q8_0"),
        ("CACHE_TYPE_K", "f16", "-ctk f16"),
        ("KV_OFFLOAD", "0", "--no-kv-offload"),
        ("NO_KV_OFFLOAD", "1", "--no-kv-offload"),
        ("NO_WEBUI", "1", "--no-webui"),
        ("CONT_BATCHING", "disabled", "-nocb"),
        ("EMBEDDINGS", "false", ""),
    ],
)
def test_a_variable_can_turn_its_flag_off(variable, value, flags):
    assert outcome([], {f"LLAMA_ARG_{variable}": value}) == outcome(flags.split(), {})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mlock", "does not lock pages"),
        ("-ctk q8_0", "always F16"),
        ("-ot exps=CPU", "--n-cpu-moe"),
        ("--mirostat=2", "sampler is not here"),
        ("--hf-file m.gguf", "give it with -hf"),
        ("--temprature 1", "did you mean --temperature"),
        ("--mclock", "unknown flag --mclock; see"),
    ],
)
def test_a_refusal_gives_the_true_reason(flags, words):
    with pytest.raises(StartupError, match=words):
        parse(["serve", *flags.split()], {}).settings()


def test_flags_that_are_rewritten_keep_our_own_meaning_too():
    settings = parse(
        ["serve", "-v", "--chat-template", "-fa", "off", "--keep", "-1"], {}
    ).settings()
    assert (settings.log_level, settings.chat_template_text, settings.flash_attn) == (
        "debug",
        None,
        "off",
    )
