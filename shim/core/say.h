/* Lines for the application's standard error. */
#pragma once

void say(const char *line);
void say_nothing_more(void);
