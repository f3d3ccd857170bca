import pytest

from orthoattn.kernels import cudnn, dispatch, pallas_gpu


@pytest.fixture
def attach_gpu(monkeypatch):
    """Answers the questions that JAX's cuDNN binding asks of the driver, and leaves it the work."""

    def attach(capability, cudnn_version=91000):
        answers = {
            "check_cudnn_version": lambda: cudnn_version,
            "check_compute_capability": lambda x: float(x) <= capability,
            "is_cuda_compute_capability_equal": lambda x: float(x) == capability,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(cudnn.binding, name, answer)

    monkeypatch.setattr(pallas_gpu, "refusal", lambda request: "this test is about cuDNN")
    dispatch.warn_once.cache_clear()
    return attach
