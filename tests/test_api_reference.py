"""docs/api.md, and the docstrings from which it is made."""

import sys

import pytest

if sys.version_info < (3, 11):
    pytest.skip("griffe2md needs Python 3.11", allow_module_level=True)

from scripts import api_reference


def test_the_page_is_current():
    page = api_reference.PAGE.read_text("utf-8")
    assert page == api_reference.render(), "docs/api.md is out of date; run `make docs`"


def test_each_public_call_describes_its_arguments_and_its_result():
    calls, wrong = dict(api_reference.public_calls()), {}
    for name, call in calls.items():
        sections = {each.kind.value: each.value for each in call.docstring.parsed}
        described = {each.name.lstrip("*") for each in sections.get("parameters", ())}
        odd = described ^ ({each.name for each in call.parameters} - {"self", "cls"})
        has_result = call.is_function and str(call.returns) not in ("None", "Iterator[None]")
        if has_result and "returns" not in sections:
            odd.add("Returns")
        if odd:
            wrong[name] = odd
    assert "WTAHashHead.topk" in calls and not wrong
