"""Helpers that the tests share: `matrices` builds inputs, `views` disguises them, `checks` judges results."""
