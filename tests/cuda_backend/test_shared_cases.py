"""The tests that all backends share, on the emulated CUDA kernels."""

# ruff: noqa: F401
from tests.loss.test_accuracy import (
    test_a_head_in_half_precision,
    test_as_the_labelled_probability_approaches_one,
    test_dtypes,
    test_every_base_form_and_target,
    test_features_next_to_a_mean,
    test_huge_dof_reaches_the_gaussian_limit,
    test_jnpl_with_its_positive_term,
    test_reductions_with_weights_and_ignored_rows,
    test_regularizers,
    test_small_and_large_dof,
    test_the_authors_vectors,
)
from tests.loss.test_traps import (
    test_a_scaled_loss_in_half_precision,
    test_any_memory_layout,
    test_any_mix_of_dtypes_under_autocast,
    test_frozen_inputs,
    test_nan_and_inf_reach_the_loss,
    test_nothing_to_learn_from,
    test_the_head_differentiates_its_raw_dof,
    test_the_narrowest_features,
    test_without_gradients,
    test_zero_rows_have_cosine_zero_and_no_gradient,
)
