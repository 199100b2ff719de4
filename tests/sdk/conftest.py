import pytest

from support.agents import HAS_OWN_TRACING


@pytest.fixture(params=["sdk-tracing-off", "sdk-tracing-on"][: 1 + HAS_OWN_TRACING])
def options(request, traced):
    """Client options: every test here runs with the SDK's own spans off and on."""
    if not HAS_OWN_TRACING:
        return {}
    is_on = request.param.endswith("on")
    return {"open_telemetry": {"tracer_provider": traced.provider} if is_on else False}


@pytest.fixture
def client(api, options):
    with api.client(**options) as client:
        yield client
