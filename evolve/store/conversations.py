"""Puts a conversation together from the prompts and replies of its turns."""

from evolve.core.conversation import Conversation
from evolve.store.database import Store
from evolve.store.history import History

_LONGEST_REPLY = 100_000  # characters, from its end
_NO_REPLY = "(The reply was empty.)"  # APIs refuse an empty message


def conversation(store: Store, history: History, attempt: str) -> Conversation:
    """Return the messages that lead up to an attempt's reply."""
    prompt = history.prompts[attempt]
    messages = [store.text(prompt.text)]
    while prompt.continues:
        reply = store.text(history.replies[prompt.continues].text)[-_LONGEST_REPLY:]
        prompt = history.prompts[prompt.continues]
        messages[:0] = [store.text(prompt.text), reply if reply.strip() else _NO_REPLY]
    return Conversation(tuple(messages), prompt.stable)
