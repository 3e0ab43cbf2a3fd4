// Plays NCCL's part for its network plugin: two processes send each other host buffers, and check every byte.
// The plugin's own functional tests need a GPU.
#include <nccl/net.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { window = 8, spare = 64, untouched = 0xff };

extern ncclNet_v6_t ncclNetPlugin_v6;
static const ncclNet_v6_t* const net = &ncclNetPlugin_v6;
static int rank;

static void require(bool holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "rank %d: failed: %s\n", rank, what);
  _exit(1);
}
#define REQUIRE(condition) require(condition, #condition)
#define CALL(call) require(net->call == ncclSuccess, #call)

static void show_warning(ncclDebugLogLevel level, unsigned long flags, const char* file, int line,
                         const char* format, ...) {
  (void)flags;
  if (level != NCCL_LOG_WARN) return;
  va_list arguments;
  va_start(arguments, format);
  fprintf(stderr, "rank %d: %s:%d: ", rank, file, line);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
}

struct Connection {
  void* listener;
  void* sender;
  void* receiver;
};

static struct Connection connect_both_ways(int other) {
  struct Connection connection = {0};
  char mine[NCCL_NET_HANDLE_MAXSIZE] = {0};
  char theirs[NCCL_NET_HANDLE_MAXSIZE];
  CALL(listen(0, mine, &connection.listener));
  REQUIRE(send(other, mine, sizeof mine, 0) == sizeof mine);
  REQUIRE(recv(other, theirs, sizeof theirs, MSG_WAITALL) == sizeof theirs);
  while (!connection.sender || !connection.receiver) {
    if (!connection.sender) CALL(connect(0, theirs, &connection.sender));
    if (!connection.receiver) CALL(accept(connection.listener, &connection.receiver));
  }
  return connection;
}

struct Transfer {
  unsigned char* bytes;
  void* registration;
  void* request;
  int done;
  int size;
};

// The prime period shows a block that arrives at the wrong offset.
static unsigned char pattern(int sender, int message, int offset) {
  return (offset + message * 2 + sender) % 251;
}

static struct Transfer registered_buffer(void* communicator, int size) {
  struct Transfer transfer = {.bytes = malloc(size)};
  REQUIRE(transfer.bytes);
  for (int i = 0; i < size; i++) transfer.bytes[i] = untouched;
  CALL(regMr(communicator, transfer.bytes, size, NCCL_PTR_HOST, &transfer.registration));
  return transfer;
}

static void release(void* communicator, struct Transfer* transfer) {
  CALL(deregMr(communicator, transfer->registration));
  free(transfer->bytes);
}

static bool is_done(struct Transfer* transfer) {
  if (transfer->request && !transfer->done) CALL(test(transfer->request, &transfer->done, &transfer->size));
  return transfer->done;
}

// A call that leaves its request null must be made again, and nothing may be posted past it.
static void move_window(const struct Connection* connection, struct Transfer* out, struct Transfer* in,
                        int size) {
  int room = size + spare;
  int tag = 0;
  for (int sent = 0, posted = 0, done = 0; done < 2 * window;) {
    if (sent < window) {
      CALL(isend(connection->sender, out[sent].bytes, size, tag, out[sent].registration, &out[sent].request));
      if (out[sent].request) sent++;
    }
    if (posted < window) {
      void* bytes = in[posted].bytes;
      CALL(
          irecv(connection->receiver, 1, &bytes, &room, &tag, &in[posted].registration, &in[posted].request));
      if (in[posted].request) posted++;
    }
    done = 0;
    for (int m = 0; m < window; m++) done += is_done(&out[m]) + is_done(&in[m]);
  }
}

static void exchange(const struct Connection* connection, int size) {
  struct Transfer out[window];
  struct Transfer in[window];
  for (int m = 0; m < window; m++) {
    out[m] = registered_buffer(connection->sender, size + spare);
    in[m] = registered_buffer(connection->receiver, size + spare);
    for (int i = 0; i < size + spare; i++) out[m].bytes[i] = pattern(rank, m, i);
  }
  move_window(connection, out, in, size);
  for (int m = 0; m < window; m++) {
    REQUIRE(in[m].size == size);
    for (int i = 0; i < size; i++) REQUIRE(in[m].bytes[i] == pattern(1 - rank, m, i));
    for (int i = size; i < size + spare; i++) REQUIRE(in[m].bytes[i] == untouched);
    release(connection->sender, &out[m]);
    release(connection->receiver, &in[m]);
  }
}

static void run_rank(int other) {
  static const int sizes[] = {0, 1, 512, 4097, 16384, 65537, 524288, 4194305, 8};
  CALL(init(show_warning));
  struct Connection connection = connect_both_ways(other);
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) exchange(&connection, sizes[i]);
  CALL(closeSend(connection.sender));
  CALL(closeRecv(connection.receiver));
  CALL(closeListen(connection.listener));
  CALL(fini());
}

int main(void) {
  int ends[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  pid_t child = fork();
  REQUIRE(child >= 0);
  rank = child == 0;
  close(ends[1 - rank]);
  run_rank(ends[rank]);
  int status = 0;
  if (child) REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  return 0;
}
