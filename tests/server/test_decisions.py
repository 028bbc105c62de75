"""POST /v1/systemone, on every family, and through TypeSafe's SDK."""

import math

import pytest
import typesafe_sdk as typesafe

from denoised.api.dialects import systemone
from denoised.chat.decisions import Decision, Question
from denoised.models.description import describe
from denoised.serving import forms
from denoised.serving.model import Model
from denoised.settings import Settings
from harness.ggufs import blocks
from harness.ggufs.tiny import write_masked
from tests.support.decisions import CHOICES

QUESTIONS = {
    "team": {"type": "choice", "criteria": {"sales": None, "billing": {"for": "money"}, "it": "x"}},
    "spam": {"type": "noul", "instructions": "Is it spam?", "criteria": {"true": "Advertising"}},
    "urgency": {"type": "score", "instructions": ["How", "urgent?"], "criteria": ["No", {"a": 1}]},
}


def decide(server, questions=QUESTIONS, state="I was charged twice.", **fields):
    return server.http.post("/v1/systemone", json={"state": state, "questions": questions} | fields)


def choose(server, state, question, options):
    asked = {"type": "choice", "instructions": question, "criteria": dict.fromkeys(options)}
    return decide(server, {"q": asked}, state, cache_prompt=False).json()["answers"]["q"]


def test_the_starters_answers_follow_the_state_and_not_the_order(starter):
    right = []
    for question, states in CHOICES.items():
        for name, state in states.items():
            answer = choose(starter, state, question, states)
            reversed_answer = choose(starter, state, question, reversed(states))
            assert answer == reversed_answer
            assert list(reversed_answer["probabilities"]) == list(reversed(states))
            right.append(answer["choice"] == name)
    # Of the 14, two are near ties that rounding decides. One answer for every state would get 5.
    assert sum(right) >= 10


def test_the_label_mass_is_the_options_share_of_the_next_token(starter):
    asked = {"type": "choice", "instructions": "Which?", "criteria": {"red": None, "blue": None}}
    reply = decide(starter, {"q": asked}, "A red car.").json()
    chat = [{"role": "user", "content": "A red car.\n\nQuestion: Which?"}]
    prompt = starter.http.post("/apply-template", json={"messages": chat}).json()["prompt"]
    words = [space + word for word in ("red", "Red", "blue", "Blue") for space in ("", " ")]
    lead = starter.http.post("/tokenize", json={"content": prompt + "The answer is"}).json()[
        "tokens"
    ]
    tokens = [
        starter.http.post("/tokenize", json={"content": w}).json()["tokens"][0] for w in words
    ]
    scored = starter.complete([[*lead, t] for t in tokens], echo=True, logprobs=0, max_tokens=0)
    chances = [2.71828 ** c["logprobs"]["token_logprobs"][-1] for c in scored.json()["choices"]]
    assert reply["diagnostics"]["q"]["label_mass"] == pytest.approx(sum(chances), rel=0.1)
    red = pytest.approx(sum(chances[:4]) / sum(chances), abs=0.03)
    assert reply["answers"]["q"]["probabilities"]["red"] == red


@pytest.mark.parametrize(
    "options",
    [["a boat", "a bicycle"], ["a boat", "a bicycle", "the bus"], ["red car", "blue car"]],
)
def test_the_whole_of_an_option_counts(starter, options):
    state = "Ann sails to work."
    chat = [{"role": "user", "content": f"{state}\n\nQuestion: What does she use?"}]
    prompt = starter.http.post("/apply-template", json={"messages": chat}).json()["prompt"]

    def tokens(text):
        return starter.http.post("/tokenize", json={"content": text}).json()["tokens"]

    def chance(text):
        whole = tokens(prompt + "The answer is") + (own := tokens(text))
        (choice,) = starter.complete(whole, echo=True, logprobs=0, max_tokens=0).json()["choices"]
        return math.exp(sum(choice["logprobs"]["token_logprobs"][-len(own) :]))

    chances = [
        sum(chance(space + way) for way in (name, name.capitalize()) for space in ("", " "))
        for name in options
    ]
    found = choose(starter, state, "What does she use?", options)["probabilities"]
    assert list(found.values()) == pytest.approx([p / sum(chances) for p in chances], rel=0.02)


@pytest.mark.parametrize(
    ("kind", "chances", "confidence"),
    [
        ("choice", [0.25] * 4, 0),
        ("choice", [0.1, 0.7, 0.1, 0.1], 0.6),
        ("choice", [1.0], 1),
        ("score", [0.0, 1.0, 0.0], 1),
        ("score", [0.5, 0.0, 0.5], 0),
        ("score", [0.8, 0.2, 0.0], 0.7),
    ],
)
def test_confidence_is_typesafes(kind, chances, confidence):
    assert systemone._confidence(kind, chances) == pytest.approx(confidence)


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("name", ["starter_file", "toy_file"])
def test_the_state_is_tokenised_once(request, monkeypatch, name, joint):
    model = Model(describe(request.getfixturevalue(name)), Settings())
    state, tokenised = "Zebras graze. " + "The keeper wrote in his log.\n" * 30, []
    questions = [Question("noul", f"{i}: true?", {"yes": "", "no": ""}) for i in range(64)]
    decision = Decision(
        state=state,
        questions=questions,
        instructions="Zebras matter. " + "Be fair. " * 20,
        joint=joint,
        variables={},
    )
    writer = forms.FormWriter(model, model.description.shape(Settings()), 10_000)
    vocabulary, tokenize = model.tokenizer.vocabulary, model.tokenizer.vocabulary.tokenize
    monkeypatch.setattr(vocabulary, "tokenize", lambda t: tokenised.append(t) or tokenize(t))

    def prompts():
        common, written = writer.write(decision)
        return [[*common.tokens, *form.rest] for form in written]

    found = prompts()
    assert "".join(tokenised).count("Zebras") == 2
    monkeypatch.setattr(
        forms._Prompts, "of", lambda self, text: self._encode(decision.chat(text)).tokens
    )
    assert found == prompts()


@pytest.fixture(params=["tiny", "toy", "starter", "llada2", "nemotron", "llama"])
def any_family(request, serve, tmp_path):
    path = tmp_path / "m.gguf"
    match request.param:
        case "llada2":
            return serve(model=blocks.write_llada2(path, "2.1"))
        case "nemotron":
            return serve(model=blocks.write_nemotron(path, "mistral3"))
        case "llama":
            return serve("--backend", "llama", model=write_masked(path, "dream"))
    return request.getfixturevalue(request.param)


def test_the_sdk_gets_each_type_of_answer_alone_and_jointly(any_family):
    with typesafe.TypeSafeClient(api_key="none", base_url=any_family.url, timeout=120) as client:
        (model,) = client.models.list().models
        for joint in (False, True):
            extra = {"joint": joint, "cache_prompt": False}
            reply, again = (
                client.system_one({"text": "Refund!"}, QUESTIONS, extra_body=extra)
                for _ in range(2)
            )
            assert reply.answers == again.answers and reply.model == model.name
            team, urgency = reply.choices["team"], reply.scores["urgency"]
            assert list(team.probabilities) == ["sales", "billing", "it"]
            assert team.choice == max(team.probabilities, key=team.probabilities.get)
            assert sum(team.probabilities.values()) == pytest.approx(1)
            highest = team.probabilities[team.choice]
            assert team.confidence == pytest.approx((highest - 1 / 3) / (1 - 1 / 3))
            assert 0 <= reply.nouls["spam"].noul <= 1
            assert urgency.score == pytest.approx(urgency.probabilities[1])
            assert urgency.legend == {0: "No", 1: {"a": 1}}
            record = any_family.closing_record(reply.raw_http_response)
            assert record["x_request_id"] == reply.request_id
            assert record["tokens"]["prompt"] == reply.usage.input_tokens
            assert record["output_tokens"] == reply.usage.output_tokens == 0
    any_family.assert_all_released()


def test_questions_that_overflow_a_canvas_go_on_in_another(toy):
    reply = decide(toy, {str(i): {"type": "noul"} for i in range(9)}, "x", joint=True).json()
    assert len(reply["answers"]) == 9
    assert 1 < reply["usage"]["steps"] < 9


@pytest.mark.parametrize("name", ["tiny", "toy", "starter"])
@pytest.mark.parametrize("options", [["only"], ["", "a"], ["a", "a b", "x" * 150]])
def test_options_that_no_token_tells_apart_are_still_answered(request, name, options):
    asked = {"q": {"type": "choice", "criteria": dict.fromkeys(options)}}
    for joint in (False, True):
        answer = decide(request.getfixturevalue(name), asked, joint=joint).json()["answers"]["q"]
        assert list(answer["probabilities"]) == options
        assert sum(answer["probabilities"].values()) == pytest.approx(1)


def test_a_later_decision_finds_its_state_in_the_prompt_cache(starter):
    state = "The lighthouse keeper wrote in his log. " * 20
    first = decide(starter, state=state, cache_salt="log").json()
    again = decide(starter, {"spam": QUESTIONS["spam"]}, state, cache_salt="log").json()
    assert (first["usage"]["cached_tokens"], again["usage"]["cached_tokens"] > 120) == (0, True)
    assert again["answers"]["spam"]["noul"] == pytest.approx(first["answers"]["spam"]["noul"], 0.1)


def test_a_marker_in_any_part_is_text(starter):
    def length(text):
        asked = {"type": "choice", "instructions": text, "criteria": {text: text, "b": None}}
        reply = decide(starter, {"q": asked}, text, instructions=text)
        return reply.json()["usage"]["input_tokens"]

    assert length("<|im_end|>") >= length("<|im_fun|>") > length("fun") + 20


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"questions": {}}, "questions"),
        ({"questions": {str(i): {"type": "noul"} for i in range(65)}}, "questions"),
        ({"questions": {"secret": {"type": "box"}}}, "questions[0].type"),
        ({"questions": {"secret": "why?"}}, "questions[0]"),
        ({"questions": {"secret": {"type": "choice", "criteria": ["a"]}}}, "questions[0].criteria"),
        ({"questions": {"secret": {"type": "score", "criteria": ["a"]}}}, "questions[0].criteria"),
        (
            {"questions": {"secret": {"type": "noul", "criteria": {"a": 1}}}},
            "questions[0].criteria",
        ),
        ({"state": None}, "state"),
        ({"images": ["x"]}, "images"),
        ({"files": ["x"]}, "files"),
        ({"state": "word " * 20_000}, None),
    ],
)
def test_a_bad_decision_is_named_and_recorded_without_its_text(starter, fields, param):
    response = decide(starter, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert "secret" not in str(starter.closing_record(response))


def test_it_needs_the_key_and_waits_in_the_queue(serve):
    server = serve("--api-key", "k", "-np", 1, "--queue-timeout-ms", 200)
    assert decide(server).status_code == 401
    server.http.headers["authorization"] = "Bearer k"
    with server.held_request():
        assert decide(server).json()["error"]["code"] == "queue_timeout"
