import pytest
import torch
import transformers

from greenroom.evaluation.judging.classifiers import skip_distant_positions


@pytest.mark.parametrize("buckets", [16, -1])
@torch.inference_mode()
def test_fewer_positions_give_the_same_result_at_any_length(buckets):
    torch.manual_seed(0)
    config = transformers.DebertaV2Config(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
        initializer_range=0.3,
        relative_attention=True,
        position_buckets=buckets,
        pos_att_type=["p2c", "c2p"],
    )
    model = transformers.DebertaV2Model(config).eval()
    texts = [torch.randint(50, (2, length)) for length in (60, 1, 2, 9, 16, 17, 64, 5)]
    expected = [model(text).last_hidden_state for text in texts]
    skip_distant_positions(model)
    torch.testing.assert_close([model(text).last_hidden_state for text in texts], expected)
    assert model.encoder.layer[0].attention.self.pos_ebd_size == 5
