import pytest
from support.judging import DEVICES


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param
