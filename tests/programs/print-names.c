/* Prints what the stateless calls return, for comparing two libraries. */
#include <infiniband/verbs.h>
#include <stdio.h>

int main(void)
{
    for (int value = -2; value < 30; value++) {
        /* rdma-core has a null for the two opcodes that do not exist. */
        const char *opcode = ibv_wr_opcode_str(value) ?: "unknown";
        printf("%d: %s, %s, %s, %s, %s, %d, %d\n", value, ibv_wc_status_str(value),
               ibv_event_type_str(value), ibv_node_type_str(value), ibv_port_state_str(value),
               opcode, ibv_rate_to_mult(value), ibv_rate_to_mbps(value));
    }
    for (int value = -2; value < 2000000; value++)
        if (mult_to_ibv_rate(value) || mbps_to_ibv_rate(value))
            printf("%d: %d, %d\n", value, mult_to_ibv_rate(value), mbps_to_ibv_rate(value));
    return 0;
}
