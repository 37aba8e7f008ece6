"""Resumed equals unbroken, warm equals cold, and n workers equal a plain loop, on random trainings.

release_tests/soak_draws.py runs many more.
"""

import pytest
from hypothesis import Phase, given, settings

from tests.draws import Checker, draws

pytestmark = pytest.mark.release


def test_the_promises_hold_on_random_trainings(request):
    checker = Checker()
    request.addfinalizer(checker.close)

    @settings(max_examples=40, phases=[Phase.generate])
    @given(draws())
    def check(drawn):
        checker.check(drawn)

    check()
    assert checker.checked >= 25
