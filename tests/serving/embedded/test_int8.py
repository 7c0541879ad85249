import pytest
import torch

from greenroom.serving.embedded.int8 import Int8Linear, Int8Product


@pytest.mark.parametrize("same_input", [True, False])
def test_each_layer_of_a_stack_is_right_to_16_bits_of_its_input(same_input):
    torch.manual_seed(0)
    codes = torch.randint(-128, 128, (2, 48, 96), dtype=torch.int8)
    scales, biases, inputs = torch.rand(2, 48, 1), torch.randn(2, 48), torch.randn(2, 2, 5, 96)
    inputs[:, 0, 0] = 0
    inputs[:, 0, 1, 7] = 3000
    product = Int8Product(codes.unbind(), scales.unbind())
    for index, given in enumerate([inputs[0]] * 2 if same_input else inputs):
        weight = codes[index].double() * scales[index]
        error = Int8Linear(product, index, biases[index])(given) - (given.double() @ weight.T + biases[index])
        assert (error.abs() <= given.abs().amax(-1, keepdim=True) * 2**-16 * weight.abs().sum(1)).all()
