"""Every request field of the APIs that we speak is honoured, harmless or refused."""

import json
import re
from typing import get_args

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import BetaMessageParam
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from typing_extensions import get_type_hints, is_typeddict

from denoised.api.dialects.anthropic.body import Turn
from denoised.api.known_fields import FIELDS, check_fields, declared_names
from denoised.errors import InvalidRequest
from harness.cases import DATA
from harness.llama_source import llama_source
from harness.routes import GENERATING_ROUTES

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 2},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": HI, "max_tokens": 2},
    "/v1/systemone": {"state": "Hi", "questions": {"q": {"type": "noul"}}},
}
SDK_TYPES = [
    chat_create_params.CompletionCreateParamsStreaming,
    completion_create_params.CompletionCreateParamsStreaming,
    response_create_params.ResponseCreateParamsStreaming,
    message_create_params.MessageCreateParamsStreaming,
    beta_create_params.MessageCreateParamsStreaming,
]
# The names and defaults in the request classes of vLLM 0.36, by route.
VLLM = json.loads((DATA / "vllm-fields.json").read_text())
DECLARED = {name for route in GENERATING_ROUTES.values() for name in declared_names(route.body)}


def test_the_table_has_every_field_of_the_sdks():
    names = set()
    for sdk_type in SDK_TYPES:
        for name, kind in get_type_hints(sdk_type).items():
            names.add(name)
            if name in ("reasoning", "text", "output_config", "stream_options"):
                (inner,) = filter(is_typeddict, (kind, *get_args(kind)))
                names |= {f"{name}.{own}" for own in get_type_hints(inner)}
    assert len(names) > 80 and not names - FIELDS.keys()


def test_a_turn_has_every_field_of_anthropics_messages():
    names = {name for kind in get_args(BetaMessageParam) for name in get_type_hints(kind)}
    assert names == declared_names(Turn)


def test_the_table_has_every_field_of_vllm_and_of_llama_server():
    source = (llama_source() / "tools/server/server-schema.cpp").read_text()
    source = source.partition("tts_inp")[0].rpartition('field_num("top_k"')[0]  # not for speech
    llama = set(re.findall(r'(?:add\(\(new field_\w+|add_alias)\("([\w.]+)"', source))
    assert len(llama) > 60 and not llama.union(*VLLM.values()) - FIELDS.keys()


def test_the_table_agrees_with_the_routes():
    for name, verdict in FIELDS.items():
        if verdict.kind != "harmless" and "." not in name:
            assert (name in DECLARED) == (verdict.kind == "honoured"), name


@pytest.mark.parametrize("route", BODIES)
def test_a_field_that_a_route_cannot_honour_is_refused_by_name(route):
    body_type = GENERATING_ROUTES[route].body
    for name, verdict in FIELDS.items():
        outer, _, inner = name.partition(".")
        if verdict.kind == "harmless" or name in declared_names(body_type):
            continue
        if not inner or (verdict.kind == "refused" and outer in declared_names(body_type)):
            with pytest.raises(InvalidRequest) as caught:
                check_fields({outer: {inner: 7} if inner else 7}, body_type, body_type.verdicts)
            assert caught.value.param == name


@pytest.mark.parametrize("route", BODIES)
def test_vllms_defaults_pass(toy, route):
    response = toy.http.post(route, json=VLLM[route] | BODIES[route])
    assert response.status_code == 200, response.text


def test_llama_servers_neutral_values_pass(toy):
    neutral = {
        "mirostat": 0, "mirostat_tau": 5.0, "typical_p": 1.0, "top_n_sigma": -1.0, "min_keep": 0,
        "xtc_probability": 0.0, "xtc_threshold": 0.1, "dry_multiplier": 0.0, "dry_base": 1.75,
        "lora": [], "n_probs": 0, "grammar": "", "id_slot": -1, "n_keep": 0, "repeat_last_n": 64,
        "samplers": ["top_k", "infill"], "n_indent": 4, "t_max_predict_ms": 500,
    }  # fmt: skip
    assert toy.http.post("/completion", json=BODIES["/v1/completions"] | neutral).is_success


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("/v1/completions", {"mirostat": 2}, "mirostat"),
        ("/v1/completions", {"typical_p": 0}, "typical_p"),
        ("/v1/completions", {"lora": [{"id": 0, "scale": 1}]}, "lora"),
        ("/v1/completions", {"truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
        ("/v1/completions", {"guided_choice": []}, "guided_choice"),
        ("/v1/completions", {"allowed_token_ids": []}, "allowed_token_ids"),
        ("/v1/completions", {"stop_token_ids": [10**6]}, "stop_token_ids"),
        ("/v1/completions", {"bad_words": ["a"], "regex": "a"}, "bad_words"),
        ("/v1/completions", {"logit_bias": [[15, True]]}, "logit_bias"),
        ("/v1/chat/completions", {"web_search_options": {}}, "web_search_options"),
        ("/v1/chat/completions", {"system": "Be brief."}, "system"),
        ("/v1/responses", {"response_format": {"type": "json_object"}}, "response_format"),
        ("/v1/responses", {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ("/v1/responses", {"n": 2}, "n"),
        ("/apply-template", {"messages": HI, "documents": [{"text": "a"}]}, "documents"),
    ],
)
def test_a_refusal_over_http(toy, route, fields, param):
    response = toy.http.post(route, json=BODIES.get(route, {}) | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("route", "field"),
    [
        ("/v1/systemone", '"questions": {"q": {"type": "score", "criteria": [1, 1e999]}}'),
        ("/v1/responses", '"metadata": {"a": [-1e999]}'),
    ],
)
def test_a_number_beyond_a_double_is_refused(toy, route, field):
    response = toy.http.post(route, content=f"{json.dumps(BODIES[route])[:-1]}, {field}}}")
    assert (response.status_code, response.json()["error"]["param"]) == (400, field.split('"')[1])


def test_an_option_that_the_model_lacks_gets_one_warning(serve, toy_file):
    masked = serve("--canvas-steps", 3, "-ub", 64)
    canvas = serve(model=toy_file)
    for _ in range(2):
        canvas.chat(guidance_scale=2, temperature=0.7, top_p=0.9, top_k=-1, min_p=0, seed=1)
    effort = {"role": "system", "output_config": {"effort": "high"}}
    canvas.http.post("/v1/messages", json={"messages": [*HI, effort], "max_tokens": 2})
    canvas.wait_for_log("output_config.effort is ignored")
    canvas.closing_record(canvas.chat(verbosity="low"))
    canvas.wait_for_log("verbosity is ignored")
    assert re.findall(r"(\S+) has no effect", masked.log) == ["--canvas-steps", "--n-ubatch"]
    assert re.findall(r"(\S+) has no effect", canvas.log) == ["guidance_scale"]
