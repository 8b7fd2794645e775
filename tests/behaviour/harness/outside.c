#include "outside.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "harness.h"

const char *shell(const char *format, ...)
{
    static __thread char output[8192];
    char command[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);

    FILE *stream = popen(command, "re");
    CHECK(stream);
    output[fread(output, 1, sizeof output - 1, stream)] = 0;
    if (pclose(stream))
        FAIL("this failed: %s", command);
    return output;
}

void inject(const char *fault) { shell("\"$SOFTVERBS_EXE\" fault %s --pid %d", fault, getpid()); }
