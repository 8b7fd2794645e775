/* Leases an IPv6 flow label for itself alone, until its input ends. */
#include <arpa/inet.h>
#include <err.h>
#include <linux/in6.h>
#include <stdio.h>

int main(void)
{
    /* With no label given, the kernel picks one. */
    struct in6_flowlabel_req lease = {
        .flr_dst = IN6ADDR_LOOPBACK_INIT,
        .flr_action = IPV6_FL_A_GET,
        .flr_share = IPV6_FL_S_EXCL,
        .flr_flags = IPV6_FL_F_CREATE,
    };
    int holder = socket(AF_INET6, SOCK_DGRAM, 0);
    if (setsockopt(holder, IPPROTO_IPV6, IPV6_FLOWLABEL_MGR, &lease, sizeof lease))
        err(1, "cannot lease a flow label");
    puts("leased");
    fflush(stdout);
    getchar();
}
