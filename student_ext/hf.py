"""Train a transformers classifier under the Student head, and make it a stock model again.

`swap` puts a module that passes its input on in the place of the last linear layer. The model's own
code then pools the features as it would pool logits, and a subclass hands the result to the head.
Nothing here imports transformers.
"""

import inspect
from collections.abc import Iterable, Mapping
from functools import cache
from operator import attrgetter
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from student_ext.head import StudentLoss
from student_ext.head.state import HF_MARK
from student_ext.loss import precision

__all__ = ["head", "restore", "swap"]

Model = TypeVar("Model", bound=nn.Module)

_TASKS = ("ForSequenceClassification", "ForTokenClassification", "ForImageClassification")


def swap(model: Model, *, trained: bool | None = None, **options: Any) -> Model:
    """Put a Student head on a sequence, token or image classifier, in place, and return the model.

    `options` are those of `StudentLoss`. A trained classifier starts the means. It counts as
    trained if it came from a checkpoint or its bias has left zero, unless `trained` says otherwise.
    """
    path, linear = _last_layer(model)
    if "reduction" in options:
        raise TypeError("swap takes no reduction: a model's loss is the mean over its labels")
    # Steps as small as a fine-tune's would be rounded away in half precision.
    dtype = precision.accumulator(linear.weight)
    options = {"device": linear.weight.device, "dtype": dtype, **options, "reduction": "sum"}
    student = StudentLoss(linear.out_features, linear.in_features, **options)
    classifier = Classifier(student, linear)
    classifier.check_bias()
    if _is_trained(model, linear) if trained is None else trained:
        student.init_from_linear(linear)
    model.set_submodule(path, classifier.train(linear.training))
    _become(model, _swapped_class(cast(type, type(model)), path))
    return model


def head(model: nn.Module) -> StudentLoss:
    """The head that a swapped model trains. Under PEFT, that is the active adapter's copy."""
    return _swapped(model).student_head()


def restore(model: Model, batches: Iterable[Mapping[str, Any]] | None = None) -> Model:
    """Turn the head back into a linear layer, in place, and return the model, which is stock again.

    `batches` are inputs of the model, as a data loader gives them, on which `to_linear` fits the
    layer. If they have labels, it is calibrated on those, so they should be held out.
    """
    swapped, student = _swapped(model), head(model)
    classifiers = {n: m for n, m in model.named_modules() if isinstance(m, Classifier)}
    for classifier in classifiers.values():
        classifier.check_bias()
    subclass, modes = type(swapped), {module: module.training for module in model.modules()}
    _become(swapped, subclass.stock)
    try:
        seen = () if batches is None else _features(model.eval(), batches, student)
        layers = {
            name: classifier.to_linear(*seen if classifier.student is student else ())
            for name, classifier in classifiers.items()
        }
    except BaseException:
        _become(swapped, subclass)
        raise
    finally:
        for module, training in modes.items():
            module.training = training
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    return model


class Classifier(nn.Module):
    """What holds the head in the last layer's place. It returns the features that it is given.

    Its state dict also has that layer's `weight` and `bias`, made from the head when it is saved.
    A checkpoint therefore gives the head's answers to a program that knows nothing of the swap.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(self, student: StudentLoss, linear: nn.Linear) -> None:
        super().__init__()
        self.student = student
        for name, tensor in (("weight", linear.weight), ("bias", linear.bias)):
            self.register_buffer(name, None if tensor is None else torch.zeros_like(tensor))

    def forward(self, features: Tensor) -> Tensor:
        return features

    def check_bias(self) -> None:
        if self.bias is None and self.student.use_prior:
            raise ValueError("use_prior needs a bias, and this model's classifier has none")

    def to_linear(self, *seen: Any) -> nn.Linear:
        linear = self.student.to_linear(*seen).to(self.weight.dtype)
        if self.bias is None:
            linear.register_parameter("bias", None)
        setattr(linear.weight, HF_MARK, True)  # so that a later swap starts from it
        return linear.requires_grad_(self.student.means.requires_grad).train(self.training)

    def _save_to_state_dict(self, *arguments: Any) -> None:  # type: ignore[override]
        for name, parameter in self.to_linear().named_parameters():
            self.get_buffer(name).copy_(parameter.detach())
        super()._save_to_state_dict(*arguments)


class _Swapped:
    """What a swapped model's class has, beside its `forward`."""

    stock: type[nn.Module]
    classifier_path: str
    accepts_loss_kwargs = True  # the Trainer then counts the labels of a whole optimiser step

    def student_head(self) -> StudentLoss:
        # PEFT's wrapper around a module forwards attributes to the copy that it trains.
        return attrgetter(f"{self.classifier_path}.student")(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle would look the class up by its name, and find the stock one.
        return _blank, (self.stock, self.classifier_path), self.__getstate__()


def _blank(stock: type, path: str) -> nn.Module:
    return object.__new__(_swapped_class(stock, path))


@cache
def _swapped_class(stock: Any, path: str) -> type:
    """A subclass serves where hooks would not: DataParallel and PEFT both reach its `forward`."""
    signature = inspect.signature(stock.forward)
    names = list(signature.parameters)[1:]

    def forward(model: Any, *args: Any, num_items_in_batch: Any = None, **inputs: Any) -> Any:
        inputs = {**dict(zip(names, args, strict=False)), **inputs}
        labels, as_dict = inputs.pop("labels", None), inputs.pop("return_dict", None)
        if labels is None and num_items_in_batch is not None:
            raise ValueError(
                "the Trainer has kept the labels from the model, and so would not train it under "
                "the Student loss. Drop compute_loss_func, and give label smoothing to swap"
            )
        output = stock.forward(model, **inputs, return_dict=True)
        student = model.student_head()
        features = output.logits.to(student.temperature.device)
        results = {**output, "logits": student.logits(features) / student.temperature}
        if labels is not None:
            labels = _per_row(labels, features)
            if num_items_in_batch is None:
                num_items_in_batch = (labels != student.ignore_index).sum()
            count = torch.as_tensor(num_items_in_batch, device=labels.device).clamp(min=1)
            results["loss"] = student(features, labels) / count.reshape(())
        output = type(output)(**results)
        as_dict = model.config.return_dict if as_dict is None else as_dict
        return output if as_dict else output.to_tuple()

    # The Trainer reads its columns from the signature. accelerate would strip `functools.wraps`.
    forward.__signature__ = signature  # type: ignore[attr-defined]
    members = {"forward": forward, "stock": stock, "classifier_path": path}
    return type(stock.__name__, (_Swapped, stock), members | {"__module__": stock.__module__})


def _become(model: Any, kind: Any) -> None:
    """Change the model's class, and the wrappers in which accelerate holds the old `forward`."""
    model.__class__, own = kind, vars(model)
    if "_original_forward" in own:  # autocast, which the next Trainer adds again
        own["forward"] = own.pop("_original_forward")
    if "_old_forward" in own:  # a device map
        own["_old_forward"] = MethodType(kind.forward, model)
    else:
        own.pop("forward", None)


def _swapped(model: nn.Module) -> _Swapped:
    for module in model.modules():
        if isinstance(module, _Swapped):
            return module
    raise ValueError(f"this {type(model).__name__} has no Student head; hf.swap gives it one")


def _last_layer(model: Any) -> tuple[str, nn.Linear]:
    """The layer that gives the logits, with its path. Other kinds of model are refused here."""
    name = type(model).__name__
    if any(isinstance(module, _Swapped) for module in model.modules()):
        raise ValueError(f"this {name} has a Student head already")
    if hasattr(model, "peft_config"):
        raise ValueError(f"this {name} has PEFT adapters; call swap before you add them")
    if not any(kind.__name__.endswith(_TASKS) for kind in type(model).__mro__):
        raise TypeError(f"swap serves sequence, token and image classifiers, and not a {name}")
    classes, problem = model.config.num_labels, model.config.problem_type
    if classes < 2 or problem not in (None, "single_label_classification"):
        raise ValueError(
            f"the Student head gives each sample one of several classes, but this {name} is for "
            f"{problem or 'regression'}, with num_labels={classes}"
        )
    found = [
        (path, module)
        for child, part in model.named_children()
        for path, module in part.named_modules(prefix=child)
        if part is not model.base_model
        and isinstance(module, nn.Linear)
        and module.out_features == classes
    ]
    # A square layer may be a hidden one that happens to be as wide as there are classes.
    if not found or any(module.in_features != classes for _, module in found[:-1]):
        raise ValueError(f"this {name} does not end in one linear layer with {classes} outputs")
    return found[-1]


def _is_trained(model: Any, linear: nn.Linear) -> bool:
    """The weight's values cannot tell: a fine-tune leaves them close to their random start."""
    if getattr(linear.weight, HF_MARK, False):
        return True
    fresh = nn.Linear(1, 1)
    model._init_weights(fresh)  # a few models, such as ResNet, start with a random bias
    return linear.bias is not None and not fresh.bias.any() and len(linear.bias.unique()) > 1


def _per_row(labels: Tensor, features: Tensor) -> Tensor:
    if labels.is_floating_point() or labels.numel() != features.shape[:-1].numel():
        raise ValueError(
            f"labels must be integers of shape {tuple(features.shape[:-1])}, but are "
            f"{labels.dtype} of shape {tuple(labels.shape)}. The Student head serves neither "
            "multi-label classification nor regression"
        )
    return labels.to(features.device).reshape(features.shape[:-1])


@torch.no_grad()
def _features(
    model: Any, batches: Iterable[Mapping[str, Any]], student: StudentLoss
) -> tuple[Tensor, Tensor | None]:
    """The rows [N, D] that reach the classifier, without padding, and their labels if any."""
    rows, known = [], []
    for batch in batches:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"batches must yield dicts of tensors, but yields a {type(batch).__name__}"
            )
        inputs = {k: v.to(model.device) if isinstance(v, Tensor) else v for k, v in batch.items()}
        labels, mask = inputs.pop("labels", None), inputs.get("attention_mask")
        features = model(**inputs, return_dict=True).logits.to(student.means.device)
        if labels is not None:
            labels = _per_row(labels, features)
            known.append(labels[labels != student.ignore_index])
            features = features[labels != student.ignore_index]
        elif mask is not None and mask.shape == features.shape[:-1]:
            features = features[mask.to(features.device, torch.bool)]
        rows.append(features.flatten(0, -2))
    if not rows:
        raise ValueError("batches is empty")
    return torch.cat(rows), torch.cat(known) if known else None
