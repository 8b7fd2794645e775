/* Holds the RoCE port, as rxe would, until its input closes. */
#include <err.h>
#include <netinet/in.h>
#include <stdio.h>

int main(void)
{
    struct sockaddr_in any = {AF_INET, htons(4791)};
    if (bind(socket(AF_INET, SOCK_DGRAM, 0), (struct sockaddr *)&any, sizeof any))
        err(1, "bind");
    fputs("[bound]\n", stderr);
    getchar();
}
