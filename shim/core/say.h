/* Lines for the application's standard error. Descriptor 2 is taken for that only while it is the file that it was
 * when the shim was loaded, or at say_note_standard_error: otherwise it may be a socket or a data file. */
#pragma once

void say(const char *line);
void say_note_standard_error(void);
void say_nothing_more(void);
