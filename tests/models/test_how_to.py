from tests.test_docs import follow_how_to


def test_per_sample_gradients_of_a_padded_batch(shell):
    follow_how_to(shell, "models.md")
