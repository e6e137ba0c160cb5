"""One rule keeps credentials out of logs and files."""

from argparse import Namespace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume.redaction import is_secret, redact, redact_text

pytestmark = pytest.mark.quick

SECRETS = "secret_key private_key access_key_id hf_token wandb_api_key aws_secret_access_key password"
SECRETS += " bos_sk credentials hf_token_read api_key_prod dbpassword secret_key_base basic_auth"
PLAIN = "text_key pad_token_id max_tokens tokenizer_name count_trained_tokens top_k mask task use_past_key_values"


def camel_case(name):
    first, *others = name.split("_")
    return first + "".join(map(str.title, others))


@pytest.mark.parametrize("spell", [str, str.upper, str.title, camel_case, lambda name: name.replace("_", "-")])
def test_names_are_told_in_any_spelling(spell):
    assert [name for name in SECRETS.split() if not is_secret(spell(name))] == []
    assert [name for name in PLAIN.split() if is_secret(spell(name))] == []


@given(
    st.text("abcXYZ019+=/:%", max_size=12),
    st.sampled_from(
        [
            "s3://key:{}@bucket/run",
            "see https://user:{}@example.org:8080/data.json now",
            "redis://:{}@example.org/0",
            "https://example.org/data?X-Amz-Signature={}&day=3",
            "HTTPS://example.org/?day=3&token={}",
        ]
    ),
)
def test_no_url_keeps_a_credential(noise, url):
    clean = redact_text(url.format(f"hush{noise}hush"))
    assert "hush" not in clean
    assert "example.org" in clean or "bucket/run" in clean
    assert redact_text(clean) == clean


@pytest.mark.parametrize(
    "text", ["hf://datasets/a/b@main", "data/part-?x=1/*.json", "top_k=5", "why?a=b", "me@example.org", "a/b:c"]
)
def test_other_text_stays(text):
    assert redact(text) == text
    assert redact(Path(text)) == Path(text)


@pytest.mark.parametrize(
    "value",
    [
        {"azure_key": "hush-4f9a"},
        {"https://me:hush@example.org/data": 0.3},
        '{"model": "a", "api_key": "hush"}',
        "A=1 HF_TOKEN=hush",
        "https://example.org/#access_token=hush",
        [("Authorization", "Bearer hush")],
    ],
    ids=str,
)
def test_a_credential_is_found_inside_a_value(value):
    assert "hush" not in repr(redact(value))


def test_each_url_of_a_list_is_cleaned_by_itself():
    assert redact("s3://a:hush@one/x,s3://two:80/y,s3://b:hush@three") == "s3://***@one/x,s3://two:80/y,s3://***@three"


def test_nested_values_are_cleaned_in_a_copy():
    def made():
        inner = {"Token": "hush", "urls": ["https://hush@example.org"], "depth": 3}
        return Namespace(options=inner, API_KEY="hush", source=Path("s3://key:hush@bucket"), rate=0.1)

    original = made()
    original.options["loop"] = original
    clean = redact(original)
    assert "hush" not in repr(clean)
    assert (clean.API_KEY, clean.options["depth"], clean.rate) == (None, 3, 0.1)
    del original.options["loop"]
    assert original == made()
