"""The prose of PDF, Word, HTML, e-mail and other documents. ``reading`` is the way in; ``formats`` lists them."""
