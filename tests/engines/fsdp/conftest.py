import pytest

from tests.engines.conformance.conftest import (  # noqa: F401
    cluster,
    pytest_collection_modifyitems,
    pytest_configure,
    several,
)


@pytest.fixture(params=["fsdp"])
def name(request):
    return request.param
