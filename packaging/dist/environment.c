// Linked only into the archive's program. The libraries that it carries were built with paths that
// exist on no user's machine, so their variables are pointed at this system's files, or at the
// archive's. The user's own certificates and scripts come first.
#include "base/file.h"
#include "base/numbers.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Debian and Arch, Fedora, openSUSE.
static const char *const certificates[] = {"/etc/ssl/certs/ca-certificates.crt",
                                           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
                                           "/etc/ssl/ca-bundle.pem"};

static void default_to_shared_file(const char *variable, const char *name) {
    char program[PATH_MAX], path[2 * PATH_MAX];
    if (!realpath("/proc/self/exe", program))
        return;
    *strrchr(program, '/') = '\0';
    snprintf(path, sizeof path, "%s/../share/quern/%s", program, name);
    setenv(variable, path, false);
}

__attribute__((constructor)) static void set_defaults(void) {
    // The system's terminal descriptions are in folders that this ncurses names otherwise.
    unsetenv("TERMINFO_DIRS");
    default_to_shared_file("TERMINFO_DIRS", "terminfo");
    default_to_shared_file("QUERN_JAVASCRIPT_DIR", "javascript");
    // Of the variables that name certificates, this one yields to the others.
    for (size_t i = 0; i < COUNT_OF(certificates); i++)
        if (file_exists(certificates[i]))
            setenv("CURL_CA_BUNDLE", certificates[i], false);
    default_to_shared_file("CURL_CA_BUNDLE", "cacert.pem");
}
