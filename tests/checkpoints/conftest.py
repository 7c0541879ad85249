from tests.quantization.conftest import short_texts  # noqa: F401
