"""A kernel SVM."""

import numpy as np
import torch
from torch import Tensor

from advsieve.errors import InputError
from advsieve.nets.fitted import Fitted

# In units of 1 / features, scikit-learn's choice for standardised ones.
_GAMMAS = (0.03, 0.1, 0.3, 1.0)
_OFFSETS = {"sigmoid": (0.0, -1.0), "rbf": (0.0,)}
_PENALTIES = (1.0, 10.0, 100.0)
FOLDS = 3


class KernelSvm(Fitted):
    """Σ dual · K(standardised features, support vector) + intercept, where K is
    tanh(γ x·v + offset) for `sigmoid` and exp(−γ ‖x − v‖²) for `rbf`.
    """

    vectors: Tensor
    dual: Tensor
    gamma: Tensor
    offset: Tensor
    intercept: Tensor

    def __init__(self, kernel: str) -> None:
        super().__init__("vectors", "dual", "gamma", "offset", "intercept")
        if kernel not in _OFFSETS:
            raise InputError(f"There is no SVM kernel {kernel!r}. Choose from: {', '.join(_OFFSETS)}.")
        self.kernel = kernel

    def fit(self, negatives: Tensor, positives: Tensor) -> None:
        """Fit to N×F pairs of rows, choosing the kernel's settings by cross-validated AUROC."""
        from sklearn.model_selection import GridSearchCV, PredefinedSplit  # slow to import
        from sklearn.svm import SVC

        if len(negatives) < FOLDS:
            raise InputError(f"The SVM needs at least {FOLDS} images to learn from, not {len(negatives)}.")
        # On raw features the sigmoid kernel saturates and does worse than chance.
        rows = self.fit_scale(torch.cat([negatives, positives])).numpy()
        settings = {
            "gamma": np.array(_GAMMAS) / rows.shape[1],
            "coef0": _OFFSETS[self.kernel],
            "C": _PENALTIES,
        }
        # An image and its attacked copy share a fold.
        folds = PredefinedSplit(np.tile(np.arange(len(negatives)) * FOLDS // len(negatives), 2))
        search = GridSearchCV(SVC(kernel=self.kernel), settings, scoring="roc_auc", cv=folds)
        search.fit(rows, np.repeat([0, 1], len(negatives)))
        if search.best_score_ < 0.5 - 1e-9:
            raise InputError(
                f"The SVM does worse than chance (AUROC {search.best_score_:.2f}). "
                "Fit it on more images or a larger eps."
            )
        svm = search.best_estimator_
        self.keep(
            vectors=svm.support_vectors_,
            dual=svm.dual_coef_[0],
            gamma=svm.gamma,
            offset=svm.coef0,
            intercept=svm.intercept_[0],
        )

    def forward(self, features: Tensor) -> Tensor:
        rows = self.standardised(features)
        products = rows @ self.vectors.T
        if self.kernel == "sigmoid":
            similarity = torch.tanh(self.gamma * products + self.offset)
        else:
            squares = rows.square().sum(1, keepdim=True) + self.vectors.square().sum(1)
            similarity = torch.exp(-self.gamma * (squares - 2 * products))
        return (similarity @ self.dual + self.intercept).to(features)
