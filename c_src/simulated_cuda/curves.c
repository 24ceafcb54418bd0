/* Each kernel's time and power at each pair of clocks, from the file that clfreq/gpu/simulated_cuda.py writes. */
#include "driver.h"

struct curve {
    char name[1024];
    unsigned count, latest; /* the point that was last asked for */
    curve *next;
    curve_point points[];
};

static curve *curves;

static curve *read_curve(FILE *file) {
    curve head = {0};
    if (fscanf(file, "%1023s %u", head.name, &head.count) != 2) return NULL;
    curve *read = zeroed(sizeof head + head.count * sizeof(curve_point));
    *read = head;
    for (curve_point *p = read->points; p < read->points + head.count; p++)
        if (fscanf(file, "%u %u %lf %lf %lf", &p->core_mhz, &p->mem_mhz, &p->time, &p->watts, &p->memory) != 5)
            misuse("the file of curves is damaged");
    return read;
}

void read_curves(void) {
    const char *path = getenv("_CLFREQ_SIMULATED_CURVES");
    FILE *file = path ? fopen(path, "re") : NULL;
    if (!file) return;
    for (curve *read; (read = read_curve(file)); curves = read) read->next = curves;
    fclose(file);
}

curve *curve_named(const char *kernel) {
    curve *found = curves;
    while (found && (!found->count || strcmp(found->name, kernel))) found = found->next;
    return found;
}

static int distance_mhz(const curve_point *point, const gpu *g) {
    return abs((int)(point->core_mhz - g->core_mhz)) + abs((int)(point->mem_mhz - g->mem_mhz));
}

curve_point curve_at(curve *curve, const gpu *g) {
    if (!curve) return (curve_point){.time = (double)g->boost_mhz / g->core_mhz, .watts = built_in_w(g, true)};
    const curve_point *points = curve->points;
    for (unsigned i = 0; i < curve->count && distance_mhz(points + curve->latest, g); i++)
        if (distance_mhz(points + i, g) < distance_mhz(points + curve->latest, g)) curve->latest = i;
    return points[curve->latest];
}
