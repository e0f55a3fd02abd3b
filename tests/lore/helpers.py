"""Builders for books and chats. In these tests one word is one token."""

from windowfit.lore import Book, Entry, Lore


def count_words(text):
    return len(text.split())


def build_entry(name, word_count=1, /, **fields):
    """Return an entry whose id and key are `name`, and whose content is `name` repeated `word_count` times."""
    return Entry(**{"id": name, "keys": [name], "content": " ".join([name] * word_count), **fields})


def build_messages(*texts):
    """Return messages with alternating roles. The last one is a user message."""
    return [
        {"role": "user" if (len(texts) - index) % 2 else "assistant", "content": text}
        for index, text in enumerate(texts)
    ]


def activate_book(book, *texts, **settings):
    """Return the lore of `book`, a `Book` or a list of entries, for the conversation `texts`."""
    if not isinstance(book, Book):
        book = Book(book)
    return Lore([book], **settings).activate(build_messages(*texts), count=count_words)


def get_included_ids(active):
    """Return the ids of the included entries."""
    return [included.id for included in active.included]


def get_skips(active):
    """Return the id and the reason of each skipped entry."""
    return [(skip.id, skip.reason) for skip in active.skipped]


def run_chat(book, *questions, **settings):
    """Return the included ids for each of `questions`, passing the state from each reply to the next."""
    texts = []
    state = None
    ids_by_reply = []
    for question in questions:
        active = activate_book(book, *texts, question, state=state, **settings)
        texts += [question, "…"]
        state = active.state
        ids_by_reply.append(get_included_ids(active))
    return ids_by_reply
