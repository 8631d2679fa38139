from llama_wizard.suggest import advise, nearest


def test_the_nearest_choice_keeps_its_own_case():
    assert nearest("SMOLM", ["Pythia", "SmolLM"]) == "SmolLM"


def test_nothing_is_offered_for_a_distant_word():
    assert nearest("banana", ["fp8", "int8"]) is None
    assert advise("banana", ["fp8", "int8"]) == "Choose from: fp8, int8."


def test_advice_gives_the_guess_and_then_every_choice():
    assert advise("itn8", iter(["fp8", "int8"])) == "Did you mean 'int8'? Choose from: fp8, int8."
