/* Graphs of kernels and of other graphs. A graph runs its nodes one at a time, in the order in which they came. */
#include "driver.h"

struct CUgraphNode_st {
    object object;
    launch launch;
    CUgraph child; /* in place of the launch */
    CUgraphNode next;
};

struct CUgraph_st {
    object object;
    CUgraphNode first, last;
    size_t node_count;
};

struct CUgraphExec_st {
    object object;
    CUgraph copy;
};

CUgraph new_graph(void) { return new_object(GRAPH, sizeof(struct CUgraph_st), NULL); }

void free_graph(CUgraph graph) {
    for (CUgraphNode node = graph->first; node; node = node->next) {
        if (node->child) free_graph(node->child);
        free_object(node);
    }
    free_object(graph);
}

static CUgraphNode add_node(CUgraph graph) {
    CUgraphNode node = new_object(NODE, sizeof *node, NULL);
    *(graph->last ? &graph->last->next : &graph->first) = node;
    graph->node_count++;
    return graph->last = node;
}

void add_kernel_node(CUgraph graph, const launch *launch) { add_node(graph)->launch = *launch; }

static CUgraph copy_of(CUgraph graph) {
    CUgraph copy = new_graph();
    for (CUgraphNode node = graph->first; node; node = node->next) {
        add_kernel_node(copy, &node->launch);
        if (node->child) copy->last->child = copy_of(node->child);
    }
    return copy;
}

static bool have_same_shape(CUgraph one, CUgraph other) {
    if (!one || !other) return one == other;
    if (one->node_count != other->node_count) return false;
    for (CUgraphNode a = one->first, b = other->first; a; a = a->next, b = b->next)
        if (!have_same_shape(a->child, b->child)) return false;
    return true;
}

static void queue_graph(queue *queue, CUgraph graph) {
    for (CUgraphNode node = graph->first; node; node = node->next) {
        if (node->child)
            queue_graph(queue, node->child);
        else
            queue_kernel(queue, &node->launch);
    }
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
    ENTER();
    REQUIRE(graph && !flags);
    *graph = new_graph();
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    ENTER();
    REQUIRE(!check_handle(graph, GRAPH));
    free_graph(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphAddChildGraphNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                                  CUgraph child) {
    ENTER();
    REQUIRE(node && (after || !count) && !check_handle(graph, GRAPH) && !check_handle(child, GRAPH));
    CUgraph copy = copy_of(child);
    *node = add_node(graph);
    (*node)->child = copy;
    return CUDA_SUCCESS;
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph *graph) {
    ENTER();
    REQUIRE(graph && !check_handle(node, NODE) && node->child);
    *graph = node->child;
    return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    ENTER();
    REQUIRE(count && !check_handle(graph, GRAPH));
    CUgraphNode node = graph->first;
    for (size_t i = 0; nodes && i < *count; i++, node = node ? node->next : NULL) nodes[i] = node;
    if (!nodes || *count > graph->node_count) *count = graph->node_count;
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) {
    ENTER();
    REQUIRE(type && !check_handle(node, NODE));
    *type = node->child ? CU_GRAPH_NODE_TYPE_GRAPH : CU_GRAPH_NODE_TYPE_KERNEL;
    return CUDA_SUCCESS;
}

/* The kernel's arguments are not kept. */
CUresult cuGraphKernelNodeGetParams_v2(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS_v2 *out) {
    ENTER();
    REQUIRE(out && !check_handle(node, NODE) && !node->child);
    const launch *l = &node->launch;
    CUkernel kernel = is_kernel(l->function) ? (CUkernel)l->function : NULL;
    *out = (CUDA_KERNEL_NODE_PARAMS_v2){.func = kernel ? function_in(l->context, kernel) : l->function,
                                        .sharedMemBytes = l->shared_bytes,
                                        .kern = kernel,
                                        .ctx = l->context};
    out->gridDimX = l->grid[0], out->gridDimY = l->grid[1], out->gridDimZ = l->grid[2];
    out->blockDimX = l->block[0], out->blockDimY = l->block[1], out->blockDimZ = l->block[2];
    return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS_v1 *out) {
    CUDA_KERNEL_NODE_PARAMS_v2 longer;
    TRY(cuGraphKernelNodeGetParams_v2(node, out ? &longer : NULL));
    memcpy(out, &longer, sizeof *out);
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    (void)flags;
    ENTER();
    REQUIRE(executable && !check_handle(graph, GRAPH));
    *executable = new_object(EXECUTABLE, sizeof **executable, NULL);
    (*executable)->copy = copy_of(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate_v2(CUgraphExec *executable, CUgraph graph, CUgraphNode *faulty, char *log, size_t room) {
    if (faulty) *faulty = NULL;
    if (log && room) *log = 0;
    return cuGraphInstantiateWithFlags(executable, graph, 0);
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, CUgraphNode *faulty, char *log, size_t room) {
    return cuGraphInstantiate_v2(executable, graph, faulty, log, room);
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *executable, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *options) {
    REQUIRE(options);
    CUresult result = cuGraphInstantiateWithFlags(executable, graph, options->flags);
    options->hErrNode_out = NULL;
    options->result_out = result ? CUDA_GRAPH_INSTANTIATE_ERROR : CUDA_GRAPH_INSTANTIATE_SUCCESS;
    return result;
}

CUresult cuGraphExecUpdate(CUgraphExec executable, CUgraph graph, CUgraphNode *faulty,
                           CUgraphExecUpdateResult *result) {
    ENTER();
    REQUIRE(result && !check_handle(executable, EXECUTABLE) && !check_handle(graph, GRAPH));
    if (faulty) *faulty = NULL;
    *result = CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    if (!have_same_shape(executable->copy, graph)) return CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
    free_graph(executable->copy);
    executable->copy = copy_of(graph);
    *result = CU_GRAPH_EXEC_UPDATE_SUCCESS;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecUpdate_v2(CUgraphExec executable, CUgraph graph, CUgraphExecUpdateResultInfo *info) {
    REQUIRE(info);
    info->errorFromNode = NULL;
    return cuGraphExecUpdate(executable, graph, &info->errorNode, &info->result);
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    ENTER();
    REQUIRE(!check_handle(executable, EXECUTABLE));
    free_graph(executable->copy);
    free_object(executable);
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    ENTER();
    REQUIRE(!check_handle(executable, EXECUTABLE));
    TRY(resolve_stream(&stream));
    TRY(check_stream_is_not_captured(stream));
    wait_for_room(stream->queue);
    TRY(prepare_stream(stream));
    queue_graph(stream->queue, executable->copy);
    return CUDA_SUCCESS;
}
