"""This module makes manifests that are wrong, and yet have the right checksum."""

import json

from hypothesis import strategies as st

from paddle_resume.core import manifest


def signed(content):
    body = json.dumps({key: value for key, value in content.items() if key != "checksum"})[1:].encode()
    return b'{"checksum":"%s",\n%s' % (manifest.checksum(body).encode(), body)


junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(data, text, value, wanted=lambda holder: True):
    content = json.loads(text)
    found = [(holder, key) for holder, key in places(content) if wanted(holder)]
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    holder[key] = value
    return signed(content)
