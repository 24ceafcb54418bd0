// The Lennard-Jones force on each atom, from a list of its neighbours.

kernel void molecular_dynamics(global float4 *forces, global const float4 *positions, global const int *neighbours,
                               int atoms, int listed, float cutoff_squared) {
    int atom = get_global_id(0);
    if (atom >= atoms) return;
    float3 here = positions[atom].xyz, force = 0;
    for (int k = 0; k < listed; k++) {
        float3 apart = here - positions[neighbours[k * atoms + atom]].xyz;
        float squared = dot(apart, apart);
        if (squared < cutoff_squared) {
            float inverse2 = 1 / squared, inverse6 = inverse2 * inverse2 * inverse2;
            force += apart * (inverse2 * inverse6 * (48 * inverse6 - 24));
        }
    }
    forces[atom] = (float4)(force, 0);
}
