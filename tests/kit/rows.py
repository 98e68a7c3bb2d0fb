"""Shorthands for what has been read from data files."""


def texts(conversations):
    """The contents of each conversation's turns."""
    return [[turn.content for turn in conversation.turns] for conversation in conversations]


def notices(conversations):
    """The different notices of the conversations, in order."""
    return list(dict.fromkeys(notice for conversation in conversations for notice in conversation.notices))
