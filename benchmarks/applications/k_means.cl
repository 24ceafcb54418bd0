// The assignment step of k-means. The points are stored one dimension after another.

kernel void k_means(global int *membership, global const float *points, global const float *centres, int count,
                    int clusters, int dimensions) {
    int point = get_global_id(0), nearest = 0;
    if (point >= count) return;
    float least = INFINITY;
    for (int cluster = 0; cluster < clusters; cluster++) {
        float squared = 0;
        for (int d = 0; d < dimensions; d++) {
            float apart = points[d * count + point] - centres[cluster * dimensions + d];
            squared += apart * apart;
        }
        if (squared < least) {
            least = squared;
            nearest = cluster;
        }
    }
    membership[point] = nearest;
}
