"""The settings of ``index``, ``search`` and ``eval --task search``. ``--help`` imports this file: keep it light."""

# The languages that have a stemmer, by their ISO 639-1 codes.
LANGUAGES = {
    **{"ar": "arabic", "da": "danish", "nl": "dutch", "en": "english", "fi": "finnish", "fr": "french"},
    **{"de": "german", "el": "greek", "hu": "hungarian", "it": "italian", "no": "norwegian", "pt": "portuguese"},
    **{"ro": "romanian", "ru": "russian", "es": "spanish", "sv": "swedish", "ta": "tamil", "tr": "turkish"},
}
