import json


def test_backward_passes_count_and_unreached_rules_say_why(shell):
    done = shell.cli("coverage", "--ops", "nn.functional.glu,rand.extended", "--format", "json")
    found = json.loads(done.stdout)
    assert found["overloads"]["aten::glu_backward"]["reached"]
    assert found["overloads"]["aten::rand.generator"]["reached"]
    assert found["unreached_rules"]["aten::cudnn_batch_norm"] == "no cpu kernel"
    assert found["unreached_rules"]["aten::poisson"] == "no sample calls it"
