import pytest

pytest.register_assert_rewrite("ranks", "reference")
