/* Starts a governor in such a way that the application gets neither a child to wait for nor a SIGCHLD. */
#pragma once

/* The command is for `sh`, which is to put the governor in the background. It gets the listener as descriptor 3. */
void start_governor(const char *command, int listener);
