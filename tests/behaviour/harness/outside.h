/* What a case has other programs do to it. */
#pragma once

/* Runs a shell command that must succeed. Its output lasts until this thread's next call. */
__attribute__((format(printf, 1, 2))) const char *shell(const char *format, ...);

/* `softverbs fault`, for this process alone. */
void inject(const char *fault);
#define NEEDS_FAULTS .not_on_rxe = "Linux has no switch for this fault"
