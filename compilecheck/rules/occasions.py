"""Says on which call a fault showed, when that was not an example as it was given."""

from ..model.events import Occasion

OCCASIONS = {
    Occasion.IN_SEQUENCE: "It shows on a later call, in the state that the calls before it have left.",
    Occasion.OTHER_VALUES: (
        "It is right on the example inputs, and wrong on a later call with other values and another seed."
    ),
    Occasion.TELLING_VALUES: "Zeros or NaN hide it in the example. It shows once those have other values.",
}
