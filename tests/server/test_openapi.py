import subprocess
import sys
from pathlib import Path

import pytest

API_PAGE = Path(__file__).parents[2] / "docs" / "api.md"


@pytest.mark.slow
def test_generated_requests_get_no_5xx_and_replies_match_the_document(serve, toy_file, tmp_path):
    # A strict pool and few steps keep what a generated request can ask for small.
    server = serve(
        "--context-pool-strict",
        "-c",
        256,
        "--max-choices",
        2,
        "-n",
        16,
        "--canvas-steps",
        2,
        model=toy_file,
    )
    checks = "not_a_server_error,status_code_conformance,"
    checks += "content_type_conformance,response_schema_conformance"
    command = [
        Path(sys.prefix) / "bin" / "schemathesis",
        "run",
        f"{server.url}/openapi.json",
        "--checks",
        checks,
    ]
    command += [
        "--seed",
        "1",
        "--max-examples",
        "15",
        "--phases",
        "fuzzing",
        "--generation-database",
        "none",
    ]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout[-4000:]
    assert server.records("generation_complete")
    assert "Traceback" not in server.log


def test_the_page_on_the_api_has_every_route_and_field(tiny):
    document, page = tiny.http.get("/openapi.json").json(), API_PAGE.read_text()
    page += (API_PAGE.parent / "options.md").read_text().replace("`--", "`").replace("-", "_")
    assert all(path.partition("{")[0] in page for path in document["paths"])
    bodies = [
        each for name, each in document["components"]["schemas"].items() if name.endswith("Body")
    ]
    assert not {
        field for body in bodies for field in body["properties"] if f"`{field}`" not in page
    }
