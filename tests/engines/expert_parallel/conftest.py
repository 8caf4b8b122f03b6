from tests.engines.conformance.conftest import (  # noqa: F401
    cluster,
    name,
    pytest_collection_modifyitems,
    pytest_configure,
    several,
)
