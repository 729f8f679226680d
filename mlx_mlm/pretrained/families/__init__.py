"""How each family of models appears in Hugging Face's files. The same tables are used to read and to write.

To add a family, describe it in a file here and add it to ``FAMILIES``, under the ``model_type`` of its config.json.
"""

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import Ability
from mlx_mlm.pretrained.families import bart, bert, deberta, mobilebert, modernbert, rotary_bert, t5, xlnet
from mlx_mlm.pretrained.families.base import Family

FAMILIES: dict[str, Family] = {
    "bert": bert.BERT,
    "distilbert": bert.DISTILBERT,
    "roberta": bert.ROBERTA,
    "xlm-roberta": bert.XLM_ROBERTA,
    "camembert": bert.CAMEMBERT,
    "albert": bert.ALBERT,
    "electra": bert.ELECTRA,
    "deberta-v2": deberta.DEBERTA,
    "modernbert": modernbert.MODERNBERT,
    "mpnet": bert.MPNET,
    "mobilebert": mobilebert.MOBILEBERT,
    "nomic_bert": rotary_bert.NOMIC_BERT,
    "gte": rotary_bert.GTE,
    "xlnet": xlnet.XLNET,
    "t5": t5.T5,
    "bart": bart.BART,
}


def model_types_with(ability: Ability) -> tuple[str, ...]:
    return tuple(model_type for model_type, family in FAMILIES.items() if ability in family.config.abilities)


def require(ability: Ability, model_type: str, name: str, advice: str = "") -> None:
    """Refuse the model ``name`` unless its family has ``ability``. ``advice`` is one more sentence for the user."""
    able = model_types_with(ability)
    if model_type not in able:
        raise MlxMlmError(
            f"{name} is a {model_type} model, which cannot {ability.value}. "
            f"Choose one of type {', '.join(able)}. {advice}".rstrip()
        )
