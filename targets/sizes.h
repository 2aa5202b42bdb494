/* What a module with open sizes adds to entry.h. Each size, offset and count of a call is the value of one row of a
 * table. The values are kept after the description that they belong to, and so in the caller's memory. */

enum Operation {
    CONSTANT, /* a */
    AXIS,     /* axis b of input a */
    /* From here on, a and b are earlier rows. */
    ADD,
    MULTIPLY,
    DIVIDE, /* rounds down */
    SMALLER,
    LARGER,
    SAME,     /* or else the inputs are bad */
    ZERO,     /* a is, or else requirement b is unmet */
    POSITIVE, /* likewise */
    AT_MOST   /* or else the inputs are too large */
};

typedef struct {
    int32_t operation;
    int64_t a, b;
} Row;

typedef struct {
    uint64_t values_offset;
    int64_t row_count;
    const Row *rows;
    const int32_t *ports; /* for each, the row where its shape starts; its strides follow */
    int32_t arena;        /* the row of the bytes that the buffers take */
} SizeTable;

static const SizeTable size_table;

static int32_t evaluate(const DLTensor *inputs, int64_t *values, int64_t *unmet) {
    for (int64_t index = 0; index < size_table.row_count; index++) {
        const Row *row = &size_table.rows[index];
        int64_t a = row->a, b = row->b, *value = &values[index];
        if (row->operation > AXIS) a = values[a], b = values[b];
        *value = a;
        switch (row->operation) {
        case AXIS: *value = inputs[a].shape[b]; break;
        case ADD:
            if (__builtin_add_overflow(a, b, value)) return VOXC_TOO_LARGE;
            break;
        case MULTIPLY:
            if (__builtin_mul_overflow(a, b, value)) return VOXC_TOO_LARGE;
            break;
        case DIVIDE: *value = b > 0 ? a / b - (a % b < 0) : 0; break; /* a requirement refuses any other divisor */
        case SMALLER: *value = a < b ? a : b; break;
        case LARGER: *value = a > b ? a : b; break;
        case SAME:
            if (a != b) return VOXC_BAD_INPUT;
            break;
        case ZERO:
        case POSITIVE:
            if (row->operation == ZERO ? a == 0 : a > 0) break;
            if (unmet) *unmet = b;
            return VOXC_BAD_SIZE;
        case AT_MOST:
            if (a > b) return VOXC_TOO_LARGE;
        }
    }
    return VOXC_OK;
}

static int64_t *values_of(const VoxcDescription *description) {
    return (int64_t *)((uintptr_t)description + size_table.values_offset);
}

uint64_t voxc_description_bytes(void) { return VOXC_DESCRIPTION_BYTES; }

int32_t voxc_describe(const DLTensor *inputs, VoxcDescription *description, uint64_t bytes, int64_t *unmet) {
    const VoxcDescription *typical = &voxc_description;
    if (!description || bytes < VOXC_DESCRIPTION_BYTES || (uintptr_t)description % sizeof(int64_t))
        return VOXC_BAD_MEMORY;
    for (int64_t port = 0; port < typical->input_count; port++)
        if (!inputs || inputs[port].ndim != typical->inputs[port].ndim || (inputs[port].ndim && !inputs[port].shape))
            return VOXC_BAD_INPUT;
    int64_t *values = values_of(description);
    int32_t status = evaluate(inputs, values, unmet);
    if (status) return status;

    DLTensor *tensors = (DLTensor *)(description + 1);
    for (int64_t port = 0; port < typical->input_count + typical->output_count; port++) {
        DLTensor *tensor = &tensors[port];
        *tensor = port < typical->input_count ? typical->inputs[port] : typical->outputs[port - typical->input_count];
        tensor->shape = values + size_table.ports[port];
        tensor->strides = tensor->shape + tensor->ndim;
    }
    *description = *typical;
    description->arena_bytes = VOXC_DESCRIPTION_BYTES + values[size_table.arena];
    description->inputs = tensors;
    description->outputs = tensors + typical->input_count;
    return VOXC_OK;
}

/* The call's own description leads the arena. The host cannot write a GPU's, so there the calling thread keeps it. */
static int32_t describe_call(const DLTensor *inputs, const DLTensor *arena, Sized *sized) {
    if (!has_room(arena, VOXC_DESCRIPTION_BYTES)) return VOXC_BAD_MEMORY;
#ifdef VOXC_CUDA
    static _Thread_local union { VoxcDescription description; char bytes[VOXC_DESCRIPTION_BYTES]; } on_host;
    VoxcDescription *description = &on_host.description;
#else
    VoxcDescription *description = (VoxcDescription *)start_of(arena);
#endif
    *sized = (Sized){description, values_of(description)};
    return voxc_describe(inputs, description, VOXC_DESCRIPTION_BYTES, NULL);
}
