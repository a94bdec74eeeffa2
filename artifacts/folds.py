"""`folds.safetensors`: what the compiler folded into the weights, so that the checkpoint's own basis can be recovered.

An adapter that was trained on the checkpoint needs it. Each tensor is named for a node of the graph, then a suffix:

    stored[n, k] = checkpoint[output_order[n], k] * input_scales[k] / output_scales[n]

A tensor that is absent changes nothing.
"""

FOLDS_FILE = "folds.safetensors"
FOLDS = "folds"  # where a graph's metadata keeps those tensors until they are written

INPUT_SCALES = "input_scales"  # float32 [K], from AWQ or SmoothQuant
OUTPUT_SCALES = "output_scales"  # float32 [N], the other side of the next linear's input scales. A norm has them too
OUTPUT_ORDER = "output_order"  # int32 [N], from act-order GPTQ, or from how a family lays out its heads
