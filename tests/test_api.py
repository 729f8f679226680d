import importlib
import inspect
import pickle

import pytest

import mlx_mlm


@pytest.mark.parametrize("name", mlx_mlm.__all__)
def test_each_public_name_is_what_it_says_even_after_its_module_is_imported(name):
    value = getattr(mlx_mlm, name)
    importlib.import_module(inspect.unwrap(value).__module__)
    assert getattr(mlx_mlm, name) is value and value.__name__ == name
    assert pickle.loads(pickle.dumps(value)) is value


def test_other_names_are_not_there():
    with pytest.raises(AttributeError, match="Stepper"):
        mlx_mlm.Stepper  # noqa: B018
