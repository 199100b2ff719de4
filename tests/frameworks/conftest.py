import pytest

pytest.register_assert_rewrite("frameworks.scenarios", "frameworks.unhooked")
