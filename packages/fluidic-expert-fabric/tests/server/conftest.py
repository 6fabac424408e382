import pytest

from fluidic_expert_fabric._server._choice import Choice


@pytest.fixture(scope="module")
def server():
    from servers import serving  # whose helpers the root conftest.py has yet to put on the path

    with serving() as found:
        yield found


@pytest.fixture
def script(monkeypatch):
    """`script(tokenizer, text)` makes that text and then the end by far the likeliest. Returns the prompts' ids."""
    generate = Choice._generate

    def set_script(tokenizer, *pieces):
        """A piece in a list is spelled with ordinary tokens."""
        spelled = [each for piece in pieces for each in ([piece] if isinstance(piece, str) else piece[0])]
        ids = [each for piece in spelled for each in tokenizer.encode(piece, add_special_tokens=False)]
        ids, prompts = [*ids, tokenizer.eos_token_id], []

        def scripted(choice, logits):
            if not choice.new_tokens:
                prompts.append(list(choice.ids))
            logits = logits.copy()
            logits[ids[min(choice.new_tokens, len(ids) - 1)]] += 100
            return generate(choice, logits)

        monkeypatch.setattr(Choice, "_generate", scripted)
        return prompts

    return set_script
