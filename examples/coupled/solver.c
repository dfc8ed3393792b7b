/* A reaction front, u_t = D u_xx + R(u), split over MPI ranks. It knows Rhapsody only as two URLs and a token.
 *
 * Every step, each rank posts its cells to a surrogate, and gets R. Every STEPS steps, rank 0 puts the field in the
 * store, and waits there for the next D. A D of 0 ends the run.
 */
#include <curl/curl.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CELLS = 240, STEPS = 500, HEADER = 128 };
static const double DX = 0.5, DT = 0.02;

static void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static const char *variable(const char *name) {
    if (!getenv(name)) fail(name, "it is not set. Run steer.py");
    return getenv(name);
}

/* Sends n doubles as .npy, if there are any, and reads m from the reply. */
static void ask(CURL *link, const char *method, const char *url, const double *in, int n, double *out, int m) {
    char body[HEADER + CELLS * sizeof(double)], *reply;
    size_t size;
    long status;
    memcpy(body, "\x93NUMPY\1\0\x76\0", 10); /* version 1.0, and 118 more bytes of header */
    char text[HEADER];
    snprintf(text, sizeof text, "{'descr': '<f8', 'fortran_order': False, 'shape': (%d,)}", n);
    snprintf(body + 10, HEADER - 9, "%-117.117s\n", text);
    if (n) memcpy(body + HEADER, in, n * sizeof(double));

    FILE *sink = open_memstream(&reply, &size);
    curl_easy_setopt(link, CURLOPT_URL, url);
    curl_easy_setopt(link, CURLOPT_CUSTOMREQUEST, method);
    curl_easy_setopt(link, CURLOPT_POSTFIELDS, body);
    curl_easy_setopt(link, CURLOPT_POSTFIELDSIZE, n ? (long)(HEADER + n * sizeof(double)) : 0L);
    curl_easy_setopt(link, CURLOPT_WRITEDATA, sink);
    CURLcode code = curl_easy_perform(link);
    fclose(sink);
    if (code != CURLE_OK) fail(url, curl_easy_strerror(code));
    curl_easy_getinfo(link, CURLINFO_RESPONSE_CODE, &status);
    if (status >= 300) fail(url, reply);
    if (m) {
        size_t start = size < 10 ? 0 : 10 + (uint8_t)reply[8] + 256 * (uint8_t)reply[9];
        if (!start || size != start + m * sizeof(double) || !strstr(reply + 10, "'<f8'"))
            fail(url, "the reply is not as many doubles as expected");
        memcpy(out, reply + start, m * sizeof(double));
    }
    free(reply);
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (CELLS % size) fail("ranks", "their number must divide 240");
    const char *surrogate = variable("RHAPSODY_SERVICE_REACTION_URL"), *store = variable("RHAPSODY_STORE_URL");
    CURL *link = curl_easy_init(); /* one handle, so that its connections stay open */
    curl_easy_setopt(link, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(link, CURLOPT_XOAUTH2_BEARER, variable("RHAPSODY_TOKEN"));

    int n = CELLS / size, left = rank ? rank - 1 : MPI_PROC_NULL, right = rank + 1 < size ? rank + 1 : MPI_PROC_NULL;
    double u[CELLS + 2], rate[CELLS], field[CELLS], diffusion;
    for (int i = 1; i <= n; i++) u[i] = (rank * n + i) * DX < 20;

    for (int round = 0;; round++) {
        MPI_Gather(u + 1, n, MPI_DOUBLE, field, n, MPI_DOUBLE, 0, MPI_COMM_WORLD);
        if (rank == 0) {
            char url[256];
            snprintf(url, sizeof url, "%s/field/%d", store, round);
            ask(link, "PUT", url, field, CELLS, NULL, 0);
            snprintf(url, sizeof url, "%s/diffusion/%d?wait=600", store, round);
            ask(link, "GET", url, NULL, 0, &diffusion, 1);
        }
        MPI_Bcast(&diffusion, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
        if (diffusion == 0) break;
        for (int step = 0; step < STEPS; step++) {
            u[0] = u[1], u[n + 1] = u[n]; /* walls, unless a neighbour sends its cell */
            MPI_Sendrecv(u + 1, 1, MPI_DOUBLE, left, 0, u + n + 1, 1, MPI_DOUBLE, right, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            MPI_Sendrecv(u + n, 1, MPI_DOUBLE, right, 1, u, 1, MPI_DOUBLE, left, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            ask(link, "POST", surrogate, u + 1, n, rate, n);
            for (int i = 1; i <= n; i++) rate[i - 1] += diffusion * (u[i - 1] - 2 * u[i] + u[i + 1]) / (DX * DX);
            for (int i = 1; i <= n; i++) u[i] += DT * rate[i - 1];
        }
    }
    curl_easy_cleanup(link);
    MPI_Finalize();
    return 0;
}
