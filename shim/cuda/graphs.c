/* A graph's launch is one unit of work. It is known by its kernels and their sizes, so that it is the same graph in the
 * next run. It keeps its identity through updates, which a decoder makes at every step as its sizes creep up. */
#include "tap.h"

enum { MAX_DEPTH = 16 }; /* of graphs within graphs */

static records graphs = {.size = sizeof(graph_record)};

typedef struct {
    uint64_t hash; /* a sum, since the order of nodes is the driver's choice */
    size_t kernel_count, threads;
} contents;

static void add_kernel(contents *all, handle node) {
    kernel_node n = {0};
    all->kernel_count++;
    if (driver.cuGraphKernelNodeGetParams_v2(node, &n) && driver.cuGraphKernelNodeGetParams(node, &n)) return;
    const kernel_record *k = know_function(n.function ?: n.kernel);
    size_t threads = 1;
    for (int i = 0; i < 3; i++) threads *= (size_t)n.grid[i] * n.block[i];
    all->threads += threads;
    all->hash += mix(k ? k->identity : 0, magnitude(threads));
}

static void add_graph(contents *all, handle graph, unsigned depth) {
    size_t count = 0;
    if (depth > MAX_DEPTH || driver.cuGraphGetNodes(graph, NULL, &count) || !count) return;
    handle *nodes = malloc(count * sizeof *nodes);
    if (!nodes || driver.cuGraphGetNodes(graph, nodes, &count)) count = 0;
    for (size_t i = 0; i < count; i++) {
        int type;
        handle child;
        if (driver.cuGraphNodeGetType(nodes[i], &type)) continue;
        if (type == CU_GRAPH_NODE_TYPE_KERNEL)
            add_kernel(all, nodes[i]);
        else if (type == CU_GRAPH_NODE_TYPE_GRAPH && !driver.cuGraphChildGraphNodeGetGraph(nodes[i], &child))
            add_graph(all, child, depth + 1);
        else
            all->hash += mix(1, type);
    }
    free(nodes);
}

static int instantiated(int status, const handle *exec, handle graph) {
    graph_record *g = status == CUDA_SUCCESS ? record_claim(&graphs, *exec) : NULL;
    if (!g) return status;
    contents all = {0};
    add_graph(&all, graph, 0);
    g->kernel_count = all.kernel_count;
    g->threads = all.threads;
    g->identity = mix(all.hash, all.kernel_count) | 1;
    return status;
}

int on_instantiate(cuGraphInstantiate_call make, handle *exec, handle graph, handle *node, char *log, size_t size) {
    return instantiated(make(exec, graph, node, log, size), exec, graph);
}

int on_instantiate_with_flags(cuGraphInstantiateWithFlags_call make, handle *exec, handle graph,
                              unsigned long long flags) {
    return instantiated(make(exec, graph, flags), exec, graph);
}

int on_instantiate_with_params(cuGraphInstantiateWithParams_call make, handle *exec, handle graph, void *params) {
    return instantiated(make(exec, graph, params), exec, graph);
}

int on_graph_destroy(cuGraphExecDestroy_call destroy, handle exec) {
    record_forget(record_find(&graphs, exec));
    return destroy(exec);
}

/* One that was made in a way that the shim does not know has only its handle to go by. */
const graph_record *know_graph(handle exec) {
    graph_record *g = record_claim(&graphs, exec);
    if (g && !g->identity) g->identity = mix(0, (uintptr_t)exec) | 1;
    return g;
}
