"""The tests that all backends share, on the mock GPU."""

import pytest

from tests.cuda_backend.mock import on_cuda
from tests.loss import test_accuracy as accuracy
from tests.loss import test_traps as traps

pytestmark = pytest.mark.long

for shared in (
    accuracy.test_a_head_in_half_precision,
    accuracy.test_any_robustness,
    accuracy.test_as_the_labelled_probability_approaches_one,
    accuracy.test_dtypes,
    accuracy.test_every_base_form_and_target,
    accuracy.test_features_next_to_a_mean,
    accuracy.test_features_that_share_an_offset,
    accuracy.test_huge_dof_reaches_the_gaussian_limit,
    accuracy.test_jnpl_with_its_positive_term,
    accuracy.test_means_on_both_sides_of_the_shortest_length,
    accuracy.test_reductions_with_weights_and_ignored_rows,
    accuracy.test_regularizers,
    accuracy.test_small_and_large_dof,
    traps.test_a_scaled_loss_in_half_precision,
    traps.test_any_memory_layout,
    traps.test_any_mix_of_dtypes_under_autocast,
    traps.test_frozen_inputs,
    traps.test_nan_and_inf_reach_the_loss,
    traps.test_nothing_to_learn_from,
    traps.test_the_narrowest_features,
    traps.test_without_gradients,
    traps.test_zero_rows_have_cosine_zero_and_no_gradient,
):
    globals()[shared.__name__] = on_cuda(shared, __name__)
del shared
