#include "support_server.h"

#include "support.h"
#include "support_bucket.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static bool send_part(int line, int file, uint64_t start, uint64_t length) {
    char *data = malloc(length + 1);
    bool is_sent = data && pread(file, data, length, (off_t)start) == (ssize_t)length &&
                   write(line, data, length) == (ssize_t)length;
    free(data);
    return is_sent;
}

/* `range` is "0-99", or "-100" for the last bytes. */
static bool send_range(int line, int file, uint64_t size, const char *range, bool stops_halfway) {
    char *rest;
    long first = strtol(range, &rest, 10);
    uint64_t start = first < 0 ? size - smaller(size, (uint64_t)-first) : (uint64_t)first;
    uint64_t end = first < 0 ? size : smaller(size, strtoul(rest + 1, NULL, 10) + 1);
    dprintf(line,
            "HTTP/1.1 206 \r\nContent-Range: bytes %lu-%lu/%lu\r\nContent-Length: %lu\r\n\r\n",
            start, end - 1, size, end - start);
    return send_part(line, file, start, (end - start) / (stops_halfway ? 2 : 1)) && !stops_halfway;
}

/* Returns whether the connection stays open. */
static bool answer(struct server *server, int line, char *request, size_t length) {
    if (strstr(request, " /bucket/"))
        return bucket_answer(line, request, length);
    bool is_due = ++server->requests == server->failing_request;
    if (is_due && server->fault == HANGS_UP)
        return false;
    const char *range = strstr(request, "Range: bytes=");
    char *path = request + strlen("GET /");
    path[strcspn(path, " ")] = '\0';
    struct stat about;
    int file = open(path, O_RDONLY);
    bool is_found = file >= 0 && fstat(file, &about) == 0 && S_ISREG(about.st_mode), goes_on = true;
    if (!is_found || (is_due && server->fault == IS_BUSY))
        dprintf(line, "HTTP/1.1 %d \r\nContent-Length: 0\r\n\r\n", is_due ? 503 : 404);
    else
        goes_on = send_range(line, file, (uint64_t)about.st_size,
                             range ? range + strlen("Range: bytes=") : "0-999999999", is_due);
    if (file >= 0)
        close(file);
    return goes_on;
}

/* A request's head is small, and comes in one piece. */
static void serve(struct server *server, int listener) {
    signal(SIGCHLD, SIG_IGN);
    for (int line; (line = accept(listener, NULL, NULL)) >= 0; close(line)) {
        if (fork())
            continue;
        setsockopt(line, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        char request[4096] = "";
        for (ssize_t length; (length = read(line, request, sizeof request - 1)) > 0 &&
                             answer(server, line, request, (size_t)length);)
            memset(request, 0, sizeof request);
        _exit(0);
    }
}

struct server *server_start(void) {
    struct server *server =
        mmap(NULL, sizeof *server, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (server == MAP_FAILED || listener < 0 || bind(listener, (void *)&address, sizeof address) ||
        listen(listener, 64) ||
        getsockname(listener, (void *)&address, &(socklen_t){sizeof address}))
        abort();
    snprintf(server->url, sizeof server->url, "http://127.0.0.1:%u", ntohs(address.sin_port));
    setenv("no_proxy", "*", 1);
    int process = fork();
    if (!process) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        serve(server, listener);
        _exit(0);
    }
    server->process = process;
    close(listener);
    return server;
}

void server_stop(struct server *server) {
    kill(server->process, SIGKILL);
    waitpid(server->process, NULL, 0);
    munmap(server, sizeof *server);
}
