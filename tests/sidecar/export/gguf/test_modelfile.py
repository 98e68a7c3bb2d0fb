"""What the Modelfile says where Ollama cannot follow the chat template. `test_jobs.py` runs one in Ollama."""

import pytest

from tunelet_sidecar.export.gguf.modelfile import modelfile


def plain(turns):
    return "".join(f"{turn.role}: {turn.content}\n" for turn in turns)


def test_a_text_that_ends_answers_is_a_parameter():
    assert modelfile(plain, "### End").endswith('\nPARAMETER stop "### End"\n')
    assert modelfile(plain, "").startswith("FROM ./model.gguf\n")


@pytest.mark.parametrize("stop_text", ['"\nFROM other', "a\rb"])
def test_one_that_a_modelfile_cannot_hold_is_left_out_with_a_warning(stop_text):
    comment, *lines = modelfile(plain, stop_text).splitlines()
    assert "must give `stop`" in comment
    assert lines == modelfile(plain, "").splitlines()


def test_a_template_that_numbers_its_turns_gets_a_warning():
    def numbered(turns):
        return "".join(f"{index}: {turn.content}\n" for index, turn in enumerate(turns))

    assert modelfile(numbered, "").startswith("# After a conversation's first answer")


def test_a_model_of_plain_text_gets_the_bare_prompt():
    assert 'TEMPLATE """{{ .Prompt }}"""' in modelfile(None, "")
