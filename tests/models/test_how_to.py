from tests.test_docs import follow_how_to


def test_how_to(shell):
    follow_how_to(shell, "training.md")
